"""All that touches an nn.Module."""
