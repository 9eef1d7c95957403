name: refunds
description: Refunds orders.
instruction: Look the order up, then refund its price.
tools:
  - name: find_order
  - name: refund
    confirm: true
before_tool_callbacks:
  - name: cap_refunds
generate_content_config:
  temperature: 0
