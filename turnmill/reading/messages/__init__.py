"""How single producers spell one part of a record, such as a call. Any layout may meet these."""
