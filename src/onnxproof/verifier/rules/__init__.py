"""The rules that decide whether an output agrees: one for each kind of precision."""
