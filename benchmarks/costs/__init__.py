"""What do passes, loading and our kernels cost?"""
