"""Token classification: a tag for each word, joined into entities."""
