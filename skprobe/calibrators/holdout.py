# FORWARDER
from skprobe.rows.near_copies import tolerated_overlap as stray_rows

__all__ = ["stray_rows"]
