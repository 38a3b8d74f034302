"""skyolo prune: removing whole channels from a trained model, and fine-tuning what is left."""
