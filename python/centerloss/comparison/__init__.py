"""`compare`: several losses or lambdas, trained and scored alike."""
