"""The router: HTTP, text, adapter fetching and scheduling. It never imports torch."""
