"""Sphinx's settings for `make docs`. The build fetches nothing."""

import skprobe

project = "skprobe"
release = skprobe.__version__
project_copyright = "2026, The skprobe developers"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "75%"}}
html_show_sourcelink = False
smartquotes_action = "D"  # Only dashes: quoted values are there to be copied.

myst_heading_anchors = 3  # So that links to headings are the same here and on GitHub.

default_role = "py:obj"  # In a docstring, `name` is a link if the reference has it, and otherwise code.
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give shapes, which say more.
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # So that several names may share an entry.
napoleon_use_param = False
napoleon_use_rtype = False
strip_signature_backslash = True  # Or `classes_` would be read as a link, and lose its underscore.
toc_object_entries_show_parents = "hide"
