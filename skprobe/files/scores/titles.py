# FORWARDER
from skprobe.files.scores.column_names import class_names_in

class_titles = class_names_in
