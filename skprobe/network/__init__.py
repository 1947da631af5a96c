"""Everything that touches an nn.Module: loading a model, choosing its blocks, and reading their outputs.

`loading` builds a model, and `copies` makes the copy that skprobe works on. `trace` follows one forward pass. From that
trace, `blocks` chooses the modules to probe and `logits` finds the logits, and `plan` records both choices. `tap` then
runs the network and reads those blocks, which `pooling` turns into features. `identity` tells models apart.
"""
