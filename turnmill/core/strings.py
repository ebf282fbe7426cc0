"""What counts as white space."""

import pyarrow as pa
import pyarrow.compute as pc

# Unicode's White_Space property, and the byte order mark.
WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\ufeff"
)


def trim(strings: pa.Array) -> pa.Array:
    return pc.utf8_trim(strings, WHITE_SPACE)
