"""From a Signature to the Cases that try to break an export."""
