# bide run examples/refunds/agent.yaml "Refund order 17." --tools examples/refunds/tools.py
name: front_desk
description: Answers customers.
instruction: Answer briefly. Transfer to the refunds agent if the customer wants money back.
tools:
  - name: find_order
sub_agents:
  - config_path: refunds.yaml
