apiVersion: v2
name: lorikeet
description: One base model, with a different LoRA adapter on every request
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for preStop's sleep
