"""Making a bundle: by training, importing or retraining, and then the one finish."""
