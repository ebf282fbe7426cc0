# A help desk's daily exports, one message a row. A ticket may go on in the next day's file.
#   ticket_id,sent_at,sender,body
#   1041,14/03/2024 09:02,customer,My parcel has not arrived.
sources:
  - path: ../data/support/*.csv
    name: support
    layout: rows
    fields: {id: ticket_id, order: sent_at, speaker: sender, text: body}
    dates: day_first
    roles: {customer: user, agent: assistant}
output: ../out/support
episodes: {targets: assistant}
split: {validation: 0.05}
