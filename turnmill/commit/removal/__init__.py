"""`turnmill remove`: finding what is to go, erasing it from every stored file, and remembering it by hash."""
