"""The encodings that the formats have in common. Each turns a stored value into its files."""
