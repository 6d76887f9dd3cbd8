"""What an operator sees of the server: metrics, and for each request a line of the log and a trace."""
