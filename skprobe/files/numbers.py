# FORWARDER
from skprobe.common.numbers import parse_number as parse_number
from skprobe.labels.matching import whole_number as whole_number
