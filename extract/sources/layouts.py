from extract.sources.item_layout import LABEL_KEYS as LABEL_KEYS  # FORWARDER
