"""Opens what earlier releases stored. Today's files need none of this."""
