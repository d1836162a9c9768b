"""Is echodraft faster than its peers, and than plain decoding?"""
