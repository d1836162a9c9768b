"""What limits the next token beside a grammar. Each wraps another constraint, or stands alone."""
