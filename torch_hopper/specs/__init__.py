"""Which kernel a call needs: frozen descriptions, and the rules that choose them."""
