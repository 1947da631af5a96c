# FORWARDER: joblib files name all of these here.
from skprobe.images.transforms import UserTransform as OwnTransform
from skprobe.network.loading.preprocessors import FunctionFromFile as UsersFunction
from skprobe.network.loading.preprocessors import _found_again, _named_transform, _second_result

__all__ = ["OwnTransform", "UsersFunction", "_found_again", "_named_transform", "_second_result"]
