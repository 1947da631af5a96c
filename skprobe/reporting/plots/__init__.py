"""The plots, as Display objects in the style of scikit-learn. They use pyplot only if they are given no axes."""
