"""Parts that several pages share: forms, status lines and graph drawing."""
