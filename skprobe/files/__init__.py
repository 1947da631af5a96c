"""Users' files: tables, score files and predictions."""
