from skprobe.probes.served import served_together as served_together  # FORWARDER
