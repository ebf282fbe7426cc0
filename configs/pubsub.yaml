# Grow a dataset from Pub/Sub, on this machine. Put in your own subscription, then:
#   turnmill watch configs/pubsub.yaml
# A message is a whole conversation, or one utterance such as
#   {"conversation_id": "c1", "turn": 2, "speaker": "user", "text": "Thanks!", "end": true}
sources:
  - path: ../out/messages # where the messages land, and stay
    pubsub:
      subscription: projects/my-project/subscriptions/chat-logs
      idle_seconds: 600
output: ../out/pubsub
split: {validation: 0.1}
