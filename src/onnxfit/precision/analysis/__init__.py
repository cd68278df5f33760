"""What is known of a model's numbers. Nothing here decides a type."""
