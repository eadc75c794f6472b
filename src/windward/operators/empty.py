from windward.sdk.context import Context
from windward.sdk.operator import BaseOperator


class EmptyOperator(BaseOperator):
    """Does nothing: a place for edges to meet."""

    ui_color = "#e8f7e4"

    def execute(self, context: Context) -> None:
        pass

    @property
    def does_nothing(self) -> bool:
        hooks = (self.on_execute_callback, self.on_success_callback, self._pre_execute_hook, self._post_execute_hook)
        return type(self).execute is EmptyOperator.execute and not self.outlets and not any(hooks)
