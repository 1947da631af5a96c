"""Everything about images, from a file's bytes to one row of a model's input.

    preprocessor.py  ImagePreprocessor, which decodes a batch, transforms each image and stacks the rows. Start here.
    decoding.py      from a path, bytes or an array to an upright RGB image
    transforms.py    from an RGB image to a tensor
    steps.py         a transform written as a list of steps in JSON
    translation.py   finds the steps of a transform of torchvision, timm or transformers
    masks.py         from a path, bytes or an array to the label of each pixel
    geometry.py      where a transform moves the pixels, so that a mask can follow them
    options.py       what the user says: transform, image_size, resize, mean and std
    choosing.py      decides between those options, an earlier extraction, the checkpoint and the model

`steps` and `options` are imported with skprobe itself, so they must not import torch.
"""
