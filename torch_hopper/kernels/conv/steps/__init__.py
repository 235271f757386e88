"""The epilogue steps whose rows are the pixels of images."""
