"""The probe scaling paper's study, through the public API. See docs/study.md."""
