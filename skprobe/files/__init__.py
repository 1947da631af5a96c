"""Read users' tables and score files, and write their predictions."""
