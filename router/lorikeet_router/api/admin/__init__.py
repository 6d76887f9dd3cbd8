"""Routes for operators: health, information, metrics, and loading adapters."""
