"""llama.cpp's grammars, in llguidance's Lark dialect and with the same language."""
