prefix_group_id: true
dependencies: [orders]
