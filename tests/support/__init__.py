"""Code that tests share. Import it normally, so that a broken module fails and is not skipped."""
