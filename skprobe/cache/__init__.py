"""Only for joblib files, which name the module that a class was in when they were written."""
