"""skprobe's own files: the activation cache, and saved calibrators."""
