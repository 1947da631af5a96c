"""From probabilities to decisions, with guarantees."""
