"""Everything about images: decoding them, the steps that prepare them for a model, and the options for those."""
