"""llama.cpp's grammars: reading them, and holding the output to one."""
