"""The HDF5 activation cache: its format, its writer and its reader."""
