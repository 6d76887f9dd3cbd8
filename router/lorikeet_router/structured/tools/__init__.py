"""Tool calls: the prompt that offers tools, the grammar of calls, and the parser that reads them."""
