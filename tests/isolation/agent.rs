//! An agent's jobs, through the official MCP client.
