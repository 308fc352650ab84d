"""File formats and dataset layouts. Other libraries' axis conventions end here."""
