"""What every stage shares: blocks of conversations, fingerprints, the ledger, errors and limits."""
