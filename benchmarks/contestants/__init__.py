"""What is raced: Lorikeet and its peers, each in a process of its own."""
