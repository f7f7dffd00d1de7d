"""The ToolExecutor: its ledger, input requests, agent stack and end-call decisions."""
