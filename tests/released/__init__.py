"""What release 0.1.0 promised. These tests hold for every later version, and their files are never written again."""
